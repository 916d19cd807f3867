"""Read-only routes over what runs have recorded."""

from fastapi import APIRouter

router = APIRouter()
