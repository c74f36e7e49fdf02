"""Adds autodist_ray.pth to the top of site-packages, which pyproject.toml has no way to say."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder.
        target = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("autodist_ray.pth", os.path.join(target, "autodist_ray.pth"))


setup(cmdclass={"build_py": BuildWithPth})
