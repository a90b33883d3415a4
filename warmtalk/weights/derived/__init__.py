"""What a restore derives from the published weights, and whether it is still valid. Nothing here imports torch.

There is a module for each folder of the workspace: `calibration`, `prepared`, `engines` and `proof`. The steps in
`bootstrap.steps` write those folders, and `artifacts` tells `warmtalk.load` which of them it can use.
"""
