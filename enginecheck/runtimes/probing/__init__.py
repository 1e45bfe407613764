"""Run a twin in an installed engine, and find by experiment why its logits differ."""
