"""Matching, claiming, region merging and naming, all on the graph view."""
