"""Reads a checkpoint of any format: finds the blocks that a layout needs, checks them and copies them."""
