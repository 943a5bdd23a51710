# A study of real images: put in your own manifests or folders. See docs/operations.md.
#   secure-fl simulate configs/hospitals.yaml --out runs/trial
#   ray job submit --working-dir . -- secure-fl run configs/hospitals.yaml --out /srv/runs/first
task: segmentation
classes: [background, lung]
image_size: [192, 192]
model: {backbone: resnet18}
# Paths are relative to this file. On a cluster each site reads what its own policy names instead.
sites:
  - {name: north, data: ../data/north/manifest.csv}
  - {name: south, data: ../data/south/manifest.csv}
  - {name: east, data: ../data/east/manifest.csv}
  - {name: west, data: ../data/west/manifest.csv}
  - {name: harbour, data: ../data/harbour/manifest.csv}
  - {name: hill, data: ../data/hill/manifest.csv}
# Others see only a cohort's sum, and a faulty or absent site costs them its whole cohort.
cohorts:
  - [north, south, east]
  - [west, harbour, hill]
rounds: 20
dp: {epsilon: 8, delta: 1.0e-5}
