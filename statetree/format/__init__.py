"""Format 1 as pure bytes: the manifest, Zarr objects and packs."""
