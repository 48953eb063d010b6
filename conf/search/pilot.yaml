# A cheaper search: short runs choose a shape and a rate, which meet the default at full length.
lr: [0.007, 0.02, 0.05]
shapes: true
pilot: 200
