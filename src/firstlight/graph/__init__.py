"""The vocabulary that models, the planner and backends share. It holds no tensors."""
