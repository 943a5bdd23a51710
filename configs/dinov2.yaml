# DINOv2 with LoRA, for 2D segmentation. Worth comparing with resnet18 if you have the compute.
# Downloads facebook/dinov2-small once. Put in your own
# classes and sites; with these synthetic phantoms:
#   secure-fl simulate configs/dinov2.yaml --out runs/dinov2 --set rounds=2
classes: [background, organ]
image_size: [96, 96]
model: {backbone: dinov2, adapter: lora, decoder: detailed}
# Only resnet18 has these by default.
training:
  batch_size: 2
  fewest_steps: 16
  augmentation: {rotation: 25, zoom: 0.25, translation: 0.125, gamma: 0.5, views: null}
sites:
  - {name: synthetic-a, data: "phantom:0"}
  - {name: synthetic-b, data: "phantom:1"}
  - {name: synthetic-c, data: "phantom:2"}
rounds: 20
