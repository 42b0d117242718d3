Bper_axis‚Ü

tensorkindÍ{"version":1,"tensors":{"per_axis":{"dtype":"int8","shape":[2,2],"quantization":{"axis":0,"scale":{"dtype":"float32","shape":[2],"data":[0.5,2.0]},"zero_point":{"dtype":"int8","shape":[2],"data":[0,1]}}}}}J