"""Programs that test_rig.py runs on the rig, through the real HIP runtime."""
