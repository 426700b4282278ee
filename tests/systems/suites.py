"""Which tests make up the store and commit suites. They keep their files in /var/tmp."""

CPP_SUITES = (
    *("For/StoreConformance", "For/RemoteStoreConformance", "LocalBackend", "RestrictedNode"),
    *("On/Checked", "On/Datasets", "On/FileApi", "On/Load", "On/Packed", "On/Saving", "On/Tables"),
)
PYTHON_SUITES = (
    *("cache", "checkpoints", "convert", "copy_commits", "cp", "crashes", "dcp", "file"),
    *("hub_cache", "modes", "pack_command", "page_cache", "replacing", "restricted", "retention"),
    *("rewrites", "save", "table"),
)
# The first counts the process's own reads from drives, which a FUSE daemon makes for it. The second
# removes a folder with an open file, which libfuse keeps there under another name. The third needs
# an atomic rename, but libfuse first moves an open target aside.
NOT_ON_FUSE = (
    "thin_slices_read_only_their_own_bytes or (test_damage_costs_a_download and gone)"
    " or racing_savers_leave_one_whole_result"
)


def cpp_filter(suites=CPP_SUITES):
    """The mock devices would repeat the same calls to the file system."""
    return "--gtest_filter=" + ":".join(f"{name}.*" for name in suites) + "-*/deferred:*/gpu"
