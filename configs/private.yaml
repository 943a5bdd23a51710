# Patient-level differential privacy, on synthetic phantoms. Runs offline:
#   secure-fl plan configs/private.yaml --out runs/private-plan
#   secure-fl simulate configs/private.yaml --out runs/private
classes: [background, organ]
image_size: [48, 48]
# Every trained parameter gets noise, so a small network learns more.
model: {backbone: unet, width: 4}
sites:
  - {name: synthetic-a, data: "phantom:0:60"}
  - {name: synthetic-b, data: "phantom:1:60"}
  - {name: synthetic-c, data: "phantom:2:60"}
rounds: 10
dp: {epsilon: 8, delta: 1.0e-5}
