"""The viewer's static files."""

from fastapi import APIRouter

router = APIRouter()
