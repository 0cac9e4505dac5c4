import threading

from tailrace.engine.control import ask, serving
from tailrace.engine.home import Home


def test_nothing_listens_once_serving_has_ended(tmp_path):
    """A thread left waiting on the closed descriptor would hold open whatever got its number next."""
    home, before = Home(tmp_path), set(threading.enumerate())
    for number in range(200):
        with serving(home, lambda request: str(request["number"])):
            if number % 2:
                assert ask(home, {"number": number}).strip() == str(number)
        assert "commands" not in {thread.name for thread in set(threading.enumerate()) - before}
        assert ask(home, {"number": number}) is None
