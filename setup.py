"""Give setuptools the version and requirements in settings.ini, and ship kernels/ inside the package."""

from configparser import ConfigParser

from setuptools import find_packages, setup

settings = ConfigParser(default_section="")  # or every section would inherit DEFAULT's keys
settings.read("settings.ini", encoding="utf-8")

setup(
    version=settings["DEFAULT"]["version"],
    install_requires=settings["DEFAULT"]["requirements"].split(),
    extras_require={name: packages.split() for name, packages in settings["extras"].items()},
    packages=[*find_packages(include=["strata_nb", "strata_nb.*"]), "strata_nb.kernels"],
    package_dir={"strata_nb": "strata_nb", "strata_nb.kernels": "kernels"},
    package_data={
        "strata_nb.kernels": ["*.h", "*.c", "*.cu"],
        "strata_nb": ["data/*", "pocket/*.gguf", "pocket/*.json"],
    },
)
