"""The built-in engine: what runs on a host, on today's TensorFlow and Keras 3. Start at `engine.py`."""
