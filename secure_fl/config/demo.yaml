# The offline demo. Every image is a synthetic phantom, and each site imitates another scanner.
task: segmentation
classes: [background, organ]
image_size: [64, 64]
model: {backbone: unet}
sites:
  - {name: synthetic-a, data: "phantom:0"}
  - {name: synthetic-b, data: "phantom:1"}
  - {name: synthetic-c, data: "phantom:2"}
  - {name: synthetic-d, data: "phantom:3"}
  - {name: synthetic-e, data: "phantom:4"}
  - {name: synthetic-f, data: "phantom:5"}
rounds: 8
