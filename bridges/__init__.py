"""All that knows another framework or its files. Installed as `statetree.bridges`."""
