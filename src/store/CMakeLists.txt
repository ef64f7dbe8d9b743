# The object store.
