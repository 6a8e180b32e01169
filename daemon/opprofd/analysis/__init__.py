"""Windows and their files. Nothing here touches a live process or the network."""
