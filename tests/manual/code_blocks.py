"""The code blocks of a Markdown page, and a reader who types them in. As a program it prints one of the README's."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
END = "\x1e"
# Runs each block that it is sent, in one namespace.
PYTHON = f"""
import ast, sys
names = {{"__name__": "__main__"}}
for line in sys.stdin:
    exec(compile(ast.literal_eval(line), "<block>", "exec"), names)
    print("\\n{END}", flush=True)
"""
# The block becomes a module in a frame of its own, so that its addresses are relative to the served folder.
BROWSER = """(address) => new Promise((resolve, reject) => {
  const frame = Object.assign(document.createElement("iframe"), { src: address + "block.html" });
  frame.onload = () => {
    const lines = [];
    frame.contentWindow.console.log = (...words) => lines.push(words.join(" "));
    frame.contentWindow.run().then(() => resolve(lines.join("\\n")), reject).finally(() => frame.remove());
  };
  document.body.append(frame);
})"""


class Block(NamedTuple):
    language: str
    code: str


def blocks_of(page):
    return [Block(*x) for x in re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text("utf-8"), re.S | re.M)]


def is_shown(expected, printed):
    """Whether the text was printed, where `...` stands for anything and runs of white space are alike."""
    parts = (re.escape(" ".join(part.split())) for part in expected.split("..."))
    return re.search(".*".join(parts), " ".join(printed.split())) is not None


class Reader:
    """Follows one page in a folder. `open_page` gives a page in Chromium."""

    def __init__(self, folder, open_page):
        self._folder, self._open_page, self._python, self._printed = folder, open_page, None, ""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._environment = os.environ | {"PATH": path}
        # pip resolves against what is installed, and changes nothing. It reads the last of these in reverse.
        self._environment |= {"PIP_DRY_RUN": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}

    def follow(self, blocks):
        try:
            for language, code in blocks:
                if name := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
                    (self._folder / name[1]).write_text(code, "utf-8")
                elif language == "text":
                    assert is_shown(code, self._printed), f"the page shows\n{code}but it printed\n{self._printed}"
                else:
                    self._printed = {"sh": self._shell, "python": self._interpreter, "js": self._browser}[language](
                        code
                    )
        finally:
            if self._python:
                self._python.communicate(timeout=60)

    def _shell(self, code):
        script = f"{code}\nprintf '{END}'; env -0"  # later blocks see what this one exports
        done = subprocess.run(["bash", "-ec", script], stdin=subprocess.DEVNULL, timeout=600, **self._options())
        printed, _, variables = done.stdout.partition(END)
        assert done.returncode == 0 and "does not provide the extra" not in printed, f"{code}\n{printed}"
        self._environment = dict(x.split("=", 1) for x in variables.split("\0")[:-1])
        return printed

    def _interpreter(self, code):
        if not self._python:
            self._python = subprocess.Popen([sys.executable, "-c", PYTHON], stdin=subprocess.PIPE, **self._options())
        print(ascii(code), file=self._python.stdin, flush=True)
        printed = ""
        for line in self._python.stdout:
            if line.startswith(END):
                return printed
            printed += line
        raise AssertionError(f"{code}\n{printed}")

    def _browser(self, code):
        named = {self._folder / Path(x).parts[0] for x in re.findall(r'"([\w./]+\.\w+)"', code)}
        paths = [path for x in named for path in (x, *x.glob("*")) if path.is_file()]
        files = {path.relative_to(self._folder).as_posix(): path.read_bytes() for path in paths}
        files |= {"block.js": code.encode(), "block.html": b'<script>run = () => import("./block.js")</script>'}
        page = self._open_page()
        folder = page.serve(files)
        try:
            return page.call(BROWSER, folder)
        finally:
            for name in files:
                del page.files[folder + name]

    def _options(self):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        return {"cwd": self._folder, "env": self._environment, **streams}


if __name__ == "__main__":
    print(blocks_of("README.md")[int(sys.argv[1])].code)
