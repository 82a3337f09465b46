backbone: 315a2b4179347a88
chosen: head
format: 1
model_type: tiny.Net
photos: 678bb26630789674
plan:
  input_size: 16
  precision: fp32
  trials:
  - batch_size: 16
    cached: true
    epochs: 8
    first_trained: high
    frozen: low
    head_rate: 0.001
    rate: 0.0005
    token_share: 1.0
request:
  framing: null
  group: null
  input_size: null
  label_column: null
  minutes: null
  model_type: tiny.Net
  only_head: null
  path_column: null
  photos: /example/photos
  precision: null
  seed: null
  skip_bad_images: null
  test: null
  val_fraction: null
  weights: /example/backbone.npz
selected_by: accuracy
tried:
- accuracy: 1.0
  balanced_accuracy: 1.0
  loss: 0.29569676518440247
  name: head
  settings:
    penalty: 30
    shrinkage: 0.7
  temperature: 0.9525850048765488
  trained: the head
