"""Pipeline parallelism: the batch is cut into microbatches, and the steps into stages."""
