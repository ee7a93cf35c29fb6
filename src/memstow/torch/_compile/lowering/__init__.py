"""Turns a schedule into executables, which are flat lists of kernel calls."""
