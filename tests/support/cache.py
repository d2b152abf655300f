"""Files that are costly to make, such as exports, made once for all the processes of a test run."""

import hashlib
import shutil

from filelock import FileLock


class RunCache:
    """A folder that lives for one run. It must not outlive the code, since a key says nothing of the code."""

    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def folder(self, key, fill):
        """The folder of `key`, which must have a stable `repr`. The first process to ask calls `fill(folder)`."""
        folder = self.root / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        with FileLock(folder.with_suffix(".lock")):
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)  # what a failed attempt left
                folder.mkdir()
                fill(folder)
                folder.with_suffix(".done").touch()
        return folder
