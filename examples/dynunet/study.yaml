# In this folder: python pretrain.py && secure-fl simulate study.yaml --out runs/dynunet
# The model runs clinic.py, so `predict`, `evaluate` and `audit` need --trust-code.
classes: [background, organ]
image_size: [48, 48]
channels: 1
model: {backbone: "clinic:model", weights: ./discs.pt}
training: {loss: "clinic:loss", transforms: "clinic:transforms", metrics: "monai.metrics:MeanIoU"}
sites: [{name: north, data: "phantom:1"}, {name: south, data: "phantom:2"}, {name: west, data: "phantom:3"}]
rounds: 5
