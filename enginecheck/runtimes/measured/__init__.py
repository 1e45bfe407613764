"""Engines that are described by data: the tables of a target file, as `targets measure` writes them."""
