"""Images and video: from files to pictures, and from pictures to a model's inputs."""
