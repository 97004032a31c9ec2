"""The import linter compares sibling packages, so it misses a cycle through a package's own `__init__.py`."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other_even_for_type_checking():
    graph = grimp.build_graph("edge_rgbd", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # A cycle raises `CycleError`, which names its modules.
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("edge_rgbd.errors") < order.index("edge_rgbd.cli")
