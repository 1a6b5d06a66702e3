"""A service with a rate for each plan and a monthly quota. Run: uvicorn fastapi_plans:app"""

import os
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from paceline import Limiter, Usage
from paceline.fastapi import RateLimit
from paceline.prometheus import register_metrics

STORE = os.environ.get("STORE", "memory://")
ACCOUNTS = {"key-1": "hobbyist", "key-2": "acme"}
PLANS = {"acme": "100/minute; 5/month calendar from 2027-01-31"}


async def authenticate_account(x_api_key: Annotated[str, Header()]) -> str:
    if x_api_key not in ACCOUNTS:
        raise HTTPException(401)
    return ACCOUNTS[x_api_key]


async def get_plan(account: str) -> str | None:
    return PLANS.get(account)


plans = Limiter("2/minute; 100/month calendar", name="plans", store=STORE, limit_for=get_plan)
metered = APIRouter(dependencies=[Depends(RateLimit(plans, key=Depends(authenticate_account)))])


@metered.get("/forecast")
async def get_forecast() -> dict[str, str]:
    return {"tomorrow": "rain"}


app = FastAPI()
app.include_router(metered)


@app.get("/usage", response_model=None)
async def get_usage(account: Annotated[str, Depends(authenticate_account)]) -> Usage:
    return await plans.get_usage_async(account)


register_metrics()


@app.get("/metrics")
def get_metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
