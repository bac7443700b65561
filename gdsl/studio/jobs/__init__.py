"""The child process. It reads a job from each line of its input, and answers in lines of JSON."""
