"""A small GPT, trained under FSDP2 and tensor parallelism."""
