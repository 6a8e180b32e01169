"""What Slurm and Kubernetes call the job to which a process belongs."""
