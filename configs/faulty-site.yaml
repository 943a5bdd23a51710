# One site sends broken updates from round 3, and screening rejects the sum of its cohort.
# The site then finds that it is the one at fault, and stands aside.
# The images are synthetic phantoms. Runs offline:
#   secure-fl simulate configs/faulty-site.yaml --out runs/faulty
# Add `--set screening=none merge=average` to see the study without that protection.
classes: [background, organ]
image_size: [64, 64]
model: {backbone: unet}
sites:
  - {name: synthetic-a, data: "phantom:0"}
  - {name: synthetic-b, data: "phantom:1"}
  - {name: synthetic-c, data: "phantom:2"}
  - {name: synthetic-d, data: "phantom:3"}
  - {name: synthetic-e, data: "phantom:4"}
  - {name: synthetic-f, data: "phantom:5", fault: {kind: sign_flip, start_round: 3}}
rounds: 8
