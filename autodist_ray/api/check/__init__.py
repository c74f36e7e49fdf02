"""`autodist-ray check`: small known cases, trained on the cluster at hand."""
