"""The process behind `Spark`. Each line of its input is a statement, and each line of its output an answer."""

import json
import os
import sys


def main():
    from pyspark.sql import SparkSession

    # Whatever Java prints must not be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    settings = json.loads(sys.argv[1])
    session = SparkSession.builder.config(map=settings).getOrCreate()
    if "spark.hadoop.hive.server2.thrift.port" in settings:
        thrift_server = session._jvm.org.apache.spark.sql.hive.thriftserver.HiveThriftServer2
        thrift_server.startWithSparkSession(session._jsparkSession, True)
    for line in sys.stdin:
        try:
            answer = {"rows": session.sql(json.loads(line)).collect()}
        except Exception as error:
            answer = {"error": str(error)[:4000]}
        print(json.dumps(answer, default=str), file=answers, flush=True)
    session.stop()


if __name__ == "__main__":
    main()
