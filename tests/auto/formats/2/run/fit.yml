backbone: 315a2b4179347a88
chosen: head
format: 2
model_type: tiny.Net
photos: 678bb26630789674
plan:
  allowance:
    chore: 3.0
    if_frozen_do: 24
    passes: 8800
    scoring: 0.0
    step: 3.2
  compared: []
  framing: squash
  input_size: 16
  model_type: tiny.Net
  precision: fp32
  trials:
  - augmentations:
    - random_zoom
    - color_jitter
    - random_flip
    - vertical_flip
    batch_size: 16
    cached: false
    epochs: 16
    first_trained: high
    frozen: low
    head_rate: 0.0005
    layer_decay: 0.85
    rate: 0.0005
    token_share: 1.0
  with_maximum: null
reading: 2
request:
  framing: null
  from_run: null
  group: null
  images: null
  input_size: null
  label_column: null
  label_separator: null
  minutes: null
  model_type: tiny.Net
  only_head: false
  path_column: null
  photos: /example/photos
  plain_head: false
  precision: fp32
  seed: 0
  skip_bad_images: false
  task: classification
  test: null
  val_fraction: null
  value_range: null
  weights: /example/backbone.npz
selected_by: accuracy
tried:
- accuracy: 1.0
  balanced_accuracy: 1.0
  loss: 0.1720829880796373
  name: head
  scored_by: cross-validation
  settings:
    penalty: 30
    shrinkage: 0.7
  temperature: 0.5441519493644993
  trained: the head
