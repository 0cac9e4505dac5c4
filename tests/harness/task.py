"""A task file, and the commands run on it."""

import yaml

from tests.harness.command import Command


class Task:
    """`spec` is the task file as a dict."""

    def __init__(self, folder, spec, *, name="shop"):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{name}.yaml"
        self.home = folder / "home"
        self.env = {"TAILRACE_HOME": self.home}
        self.spec = {}
        self.commands = []
        self.edit(**spec)

    def close(self):
        """Kills whatever is still running."""
        for command in self.commands:
            command.kill()

    def edit(self, **keys):
        """Replaces top-level keys (None removes one), atomically, as a running task may be reading the file."""
        self.spec = {key: value for key, value in (self.spec | keys).items() if value is not None}
        draft = self.path.with_suffix(".draft")
        draft.write_text(yaml.safe_dump(self.spec, sort_keys=False, allow_unicode=True), encoding="utf-8")
        draft.replace(self.path)

    def spawn(self, verb, *arguments, env=None, wrapper=()):
        """Starts `tailrace VERB TASK ARGUMENTS...` in the background."""
        command = Command([verb, self.path, *arguments], self.path.parent, env=self.env | (env or {}), wrapper=wrapper)
        self.commands.append(command)
        return command

    def run(self, verb, *arguments, timeout=120, **options):
        return self.spawn(verb, *arguments, **options).wait(timeout)

    def start(self, *arguments, **options):
        return self.spawn("run", *arguments, **options)

    def try_catch_up(self, **options):
        return self.run("run", "--until-caught-up", **options)

    def catch_up(self, **options):
        return self.try_catch_up(**options).expect(0)
