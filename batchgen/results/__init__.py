"""What is made from a job's parts: the report and the exported dataset."""
