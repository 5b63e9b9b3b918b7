"""Format 1 on a disk or an object store: the manifest, the objects, and the commit."""
