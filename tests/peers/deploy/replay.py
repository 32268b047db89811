"""Follow the Dockerfile without an engine, in a scratch folder that stands for `/`.

Under root, the build stage runs as one user with no account and the result as another, so the
installed files are as read-only as they are in the image. Otherwise both are the current user.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.servers import ROOT

IS_ROOT = os.geteuid() == 0
BUILDER = 10002 if IS_ROOT else os.geteuid()
METADATA = {"USER", "WORKDIR", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD"}
# How this machine reaches its package index and the model hub.
NETWORK = re.compile(
    r"PIP_|HF_HUB_(DISABLE|ETAG|DOWNLOAD)|HF_ENDPOINT|SSL_|REQUESTS_|\w+_(?i:proxy)"
)


def instructions():
    text = re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", " ")
    return [tuple(line.split(None, 1)) for line in text.splitlines() if line.strip()]


class Image:
    def __init__(self, folder):
        self.folder = folder
        self.declared = dict(instructions())  # the last of each kind
        self.uid = int(self.declared["USER"].split(":")[0])
        self.user = self.uid if IS_ROOT else os.geteuid()
        self.env = {name: value for name, value in os.environ.items() if NETWORK.match(name)}

    def path(self, text):
        return re.sub(r"(?<![\w/])/(src|opt|data)\b", rf"{self.folder}/\1", text)

    def command(self, uid, words, **env):
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"] * IS_ROOT
        return [*become, "env", "-i", *map("=".join, {**self.env, **env}.items()), *words]

    def build(self):
        os.chown(self.folder, BUILDER, -1)
        self.folder.chmod(0o755)
        self._base_python()
        building = False
        for kind, rest in instructions():
            if kind == "FROM":
                assert rest.startswith("python:{}.{}-".format(*sys.version_info))
                building = rest.endswith("AS build")
            elif kind == "COPY" and building:
                self._copy(*rest.split())
            elif kind == "COPY":
                assert rest == "--from=build /opt/rollfit /opt/rollfit"
                shutil.rmtree(self.path("/src"))  # nothing else reaches the last stage
            elif kind == "RUN":
                script = self.path(rest.replace(str(self.uid), str(self.user)))
                uid = BUILDER if building else os.geteuid()
                command = self.command(uid, ["sh", "-c", script], HOME=self.path("/src"))
                subprocess.run(command, cwd=self.folder, check=True)
            elif kind == "ENV":
                for pair in shlex.split(self.path(rest).replace("$PATH", self.env["PATH"])):
                    self.env.update([pair.split("=", 1)])
            else:
                assert kind in METADATA

    def words(self, kind):
        text = self.declared[kind]
        return json.loads(text[text.index("[") :])

    def _base_python(self):
        """What FROM gives. A Python in root's home is copied, since no other user can run it."""
        prefix = Path(sys.base_prefix)
        if IS_ROOT and prefix.is_relative_to(Path.home()):
            unused = shutil.ignore_patterns("site-packages", "test", "*.a", "*.opt-?.pyc")
            prefix = shutil.copytree(prefix, self.folder / "python", ignore=unused)
            self.env["LD_LIBRARY_PATH"] = str(prefix / "lib")
        (self.folder / "bin").mkdir()
        python = prefix / "bin/python{}.{}".format(*sys.version_info)
        (self.folder / "bin/python").symlink_to(python)
        self.env["PATH"] = f"{prefix}/bin:{self.folder}/bin:/usr/sbin:/usr/bin:/sbin:/bin"

    def _copy(self, *paths):
        target = Path(self.path(paths[-1]))
        target.mkdir(parents=True, exist_ok=True)
        os.chown(target, BUILDER, -1)
        for source in paths[:-1]:
            assert f"!{source}" in (ROOT / ".dockerignore").read_text().splitlines()
            if (ROOT / source).is_dir():
                ignored = shutil.ignore_patterns("__pycache__")
                shutil.copytree(ROOT / source, target, ignore=ignored, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, target)
