"""Questions that the passes ask about a graph. Nothing here changes one."""
