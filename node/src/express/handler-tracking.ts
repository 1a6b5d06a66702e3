// Express does not tell middleware when a later handler has finished. A permit must outlive a
// disconnect while the handler runs, so the routes that such a request reaches are instrumented.

import type { NextFunction, Request, RequestHandler, Response } from "express";
import { ResponseTracker } from "../http/node-response.js";

interface Route {
  stack?: { handle: RequestHandler }[];
}

/** Express treats a function with more parameters as an error handler. */
const MAX_HANDLER_ARITY = 3;

const instrumentedRoutes = new WeakSet<Route>();

function instrumentRoute(route: Route | undefined): void {
  if (route?.stack === undefined || instrumentedRoutes.has(route)) return;
  instrumentedRoutes.add(route);
  for (const layer of route.stack) {
    if (layer.handle.length > MAX_HANDLER_ARITY) continue;
    // A proxy keeps the handler's name, arity and properties.
    layer.handle = new Proxy(layer.handle, {
      apply(handle, receiver, args: [Request, Response, NextFunction]) {
        const callHandler = (): unknown => Reflect.apply(handle, receiver, args);
        const tracker = ResponseTracker.find(args[1]);
        return tracker === undefined ? callHandler() : tracker.runHandler(callHandler);
      },
    });
  }
}

/** @internal */
export function trackRouteHandlers(request: Request): void {
  let route: Route | undefined = request.route;
  instrumentRoute(route);
  Object.defineProperty(request, "route", {
    configurable: true,
    enumerable: true,
    get: () => route,
    set(value: Route | undefined) {
      route = value;
      instrumentRoute(value);
    },
  });
}
