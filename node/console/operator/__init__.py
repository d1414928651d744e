"""The operator's pages about the node itself. `pages.py` lists them."""
