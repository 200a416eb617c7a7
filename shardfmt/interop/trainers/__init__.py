"""Folders that trainers and model libraries arrange from files of the other formats."""
