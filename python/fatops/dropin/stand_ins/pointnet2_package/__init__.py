"""The package that installing `pointnet2._ext` makes round it."""
