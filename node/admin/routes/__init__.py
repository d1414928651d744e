"""The routes of the admin API, with one module for each subject."""
