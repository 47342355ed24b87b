# Importing torchair patches torch for good, so test_torchair.py runs the cases in a child process.
collect_ignore = ["cases"]
