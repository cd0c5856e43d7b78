"""What import-linter's contracts in pyproject.toml cannot say: no cycle anywhere, and no idle or missing dependency."""

import graphlib
import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import TESTS


@pytest.fixture(scope="module")
def imports():
    """The direct imports of each module, those inside functions and those for type checking too."""
    graph = grimp.build_graph("runner", include_external_packages=True, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_no_module_imports_itself_by_any_route(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a cycle raises, and names its modules
    assert order.index("runner.errors") < order.index("runner.launch.run")


def test_the_dependencies_are_the_libraries_that_are_imported(imports):
    """Each dependency is imported, and each import is of a dependency or of a library in one of the users' extras."""
    libraries = {module for module in imports if module.partition(".")[0] not in {"runner", *sys.stdlib_module_names}}
    distributions = packages_distributions()
    imported = {canonicalize_name(distributions[library][0]) for library in libraries}
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name not in ("dev", "bench")]
    required, optional = (
        {canonicalize_name(Requirement(line).name) for line in lines}
        for lines in (project["dependencies"], sum(extras, []))
    )
    assert required == imported - optional
