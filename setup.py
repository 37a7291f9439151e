"""Give setuptools the version and requirements in settings.ini, and ship the kernels and the notebooks too."""

from configparser import ConfigParser

from setuptools import find_packages, setup

settings = ConfigParser(default_section="")  # or every section would inherit DEFAULT's keys
settings.read("settings.ini", encoding="utf-8")
outside = {
    "strata_nb.kernels": "kernels",
    "strata_nb.notebooks": "nbs",
    "strata_nb.results": "benchmarks/results",  # these two are read by notebooks
    "strata_nb.fixtures": "tests/fixtures",
}

setup(
    version=settings["DEFAULT"]["version"],
    install_requires=settings["DEFAULT"]["requirements"].strip().splitlines(),
    extras_require={name: packages.strip().splitlines() for name, packages in settings["extras"].items()},
    packages=[*find_packages(include=["strata_nb", "strata_nb.*"]), *outside],
    package_dir={"strata_nb": "strata_nb", **outside},
    include_package_data=False,
    package_data={
        "strata_nb.kernels": ["*.h", "*.c", "*.cu"],
        "strata_nb.notebooks": ["**/*.ipynb", "images/*"],
        "strata_nb.results": ["**/*.json"],
        "strata_nb.fixtures": ["qwen4exp-fused.gguf", "qwen4exp.npz"],
        "strata_nb": ["data/*", "pocket/*.gguf", "pocket/*.json"],
    },
)
