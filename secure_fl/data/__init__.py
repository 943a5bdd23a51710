"""Reading a site's images. `site.load_site` is the way in, and `survey` runs these steps in order.

1. `layouts` lists the cases, and decides which images belong to one patient.
2. `formats` reads each image and each mask, and lines the two up.
3. `labels` works out which class each label or mask value stands for.
4. `prepare` makes the network's input from both, and keeps it for later rounds.
5. `layouts.split` deals the patients to train, val and test.

`starter` is the command `init`, and `report` is what `check` shows of a site.
"""
