"""Files: finding, reading and writing them, the array cache and the download."""
