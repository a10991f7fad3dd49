"""Imports checkpoints from openpi, LeRobot and transformers, and exports policies for deployment."""
