from ..head.flame_files import flame_file, flame_head  # noqa: F401
