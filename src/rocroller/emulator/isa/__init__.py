"""What instructions mean: decoding, arithmetic and addresses. Nothing here touches memory."""
